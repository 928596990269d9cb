"""A real Mosquitto on loopback, and a client subscribed to every topic."""

import subprocess

from paho.mqtt import client, enums

from testing.daemon_harness import find_free_port, wait_until


class Broker:
    def __init__(self, program):
        self._program = program
        self._process = None
        self._messages = []
        self.port = find_free_port()
        self.client = client.Client(enums.CallbackAPIVersion.VERSION2)
        self.client.on_message = lambda _client, _data, message: self._messages.append(message)
        self.client.on_connect = lambda *_: self.client.subscribe("#")
        self.client.reconnect_delay_set(0.05, 0.05)

    def start(self):
        command = [self._program, "-p", str(self.port)]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        self.client.connect_async("127.0.0.1", self.port)
        self.client.loop_start()
        wait_until(self.client.is_connected)
        return self

    def get_payloads(self, topic_suffix):
        return [each.payload for each in self._messages if each.topic.endswith(topic_suffix)]

    def wait_for_message(self, topic_suffix, text):
        wait_until(lambda: any(text.encode() in each for each in self.get_payloads(topic_suffix)))

    def close(self):
        self.client.loop_stop()
        if self._process:
            self._process.kill()
            self._process.wait()
