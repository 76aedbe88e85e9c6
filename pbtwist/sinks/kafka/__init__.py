"""The sinks that publish to Kafka: the events of VES routes, and the frames of listeners and subscriptions."""
