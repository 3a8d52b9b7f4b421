"""What people read: terminal tables, HTML pages and plots."""
