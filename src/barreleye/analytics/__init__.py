"""From detections to tracks, counts and the bird's-eye view."""
