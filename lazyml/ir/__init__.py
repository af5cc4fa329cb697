"""The graph: dtypes, index algebra, views and nodes. Nothing here knows about devices' drivers."""
