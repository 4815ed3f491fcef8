"""Models, data, callbacks and whole projects as users write them. ../resume_parts.py is named by stored fixtures."""
