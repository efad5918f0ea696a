"""The rules that a device may follow, and the search for those that give its outputs."""
