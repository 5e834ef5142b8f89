"""A model in a U shape: its ends on an edge, and the layers between in a cloud. Each side is a torch world."""
