"""A trained model outside its run: built again in the calling process, or exported."""
