"""A renderer of labeled rooms and streets, as the detector's upright views show them.

World coordinates are in meters, with z up. The camera is at (0, 0, height). Every object is
modeled at the origin, standing on z = 0, with its front toward -y.
"""
