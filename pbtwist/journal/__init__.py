"""The journal keeps accepted messages on disk until every sink that wants them has confirmed them."""
