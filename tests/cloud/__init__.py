"""Tests on the lab: real processes, MariaDB and RabbitMQ. See docs/lab.md."""
