"""What each layer's cache holds, with what scales, and whether they were large enough."""
