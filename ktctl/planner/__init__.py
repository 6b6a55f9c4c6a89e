"""Lists candidates, prices them, picks one and says why."""
