"""`barreleye.db`: its schema, its migrations and its connections."""
