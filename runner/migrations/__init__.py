"""Code that exists only so that runs stored by earlier releases still open and resume."""
