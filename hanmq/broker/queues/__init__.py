"""A queue, its worker, its subscribers and its hook."""
