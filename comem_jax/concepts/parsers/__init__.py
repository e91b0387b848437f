"""The parsers, which turn a text into concepts and relations."""
