"""Boxes, polygons, radial shape encodings and their overlap, using NumPy and shapely."""
