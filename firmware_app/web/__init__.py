"""Operator interfaces: the web page, the HTTP API, MQTT and the webhook."""
