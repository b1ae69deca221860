"""One adapter per wire protocol, over `moot.chat`."""
