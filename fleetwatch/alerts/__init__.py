"""Rules, their alerts, and the gate that they shut."""
