"""Live cameras as a service: a page, a store, MQTT, webhooks and metrics."""
