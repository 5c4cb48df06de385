"""What a run folder says: the HTML page, warnings in words, and the table of results."""
