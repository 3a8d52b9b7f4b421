"""Work on whole files: scoring, aggregates, review sheets and drafting a schema."""
