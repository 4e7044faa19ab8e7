"""Image-text retrieval: rank images for a caption, and captions for an image."""
