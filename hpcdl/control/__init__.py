"""How a job's processes talk outside the collectives: messages, the handshake and the store."""
