"""Large models that answer a variable from its description, and the tables of their answers."""
