"""An audit in words: as a screen, and as a page. Words are made last, from the results' data."""
