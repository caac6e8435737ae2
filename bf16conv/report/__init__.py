"""The forms of a report: terminal, JSON and HTML."""
