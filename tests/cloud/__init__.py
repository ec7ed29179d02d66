"""Tests on the lab: real processes, MariaDB and RabbitMQ. See docs/dev/lab.md."""
