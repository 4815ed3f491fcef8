"""How processes reach one another: addresses, a handshake, and a channel for plain data and tensors."""

from runner.comm.channel import Channel, Message, exchange
from runner.comm.handshake import challenge, respond
from runner.comm.network import EVERYWHERE, LOOPBACK, is_loopback, serve

__all__ = ["EVERYWHERE", "LOOPBACK", "Channel", "Message", "challenge", "exchange", "is_loopback", "respond", "serve"]
