"""Lens models, calibration files, camera poses and gravity-aligned views."""
