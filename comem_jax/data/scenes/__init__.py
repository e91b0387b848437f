"""The built-in synthetic scenes, which let every config run with no dataset."""
