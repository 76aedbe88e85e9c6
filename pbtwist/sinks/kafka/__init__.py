"""The sink that publishes the events of a VES route to its Kafka topic."""
