"""Tests on the lab: real processes, MariaDB and RabbitMQ."""
