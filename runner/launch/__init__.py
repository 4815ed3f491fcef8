"""Starting and watching the processes of a run. The supervising side never imports torch."""
