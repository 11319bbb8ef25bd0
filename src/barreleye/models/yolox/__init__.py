"""YOLOX with ray heads."""
