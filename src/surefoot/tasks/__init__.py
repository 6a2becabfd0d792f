"""Tasks know their data and their model. They never see an optimizer, a rank or a checkpoint."""
