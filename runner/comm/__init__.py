"""How processes reach one another: addresses, a handshake, a channel for plain data and tensors, and file transfers."""

from runner.comm.channel import Channel, Message, exchange
from runner.comm.handshake import challenge, respond
from runner.comm.network import EVERYWHERE, LOOPBACK, is_loopback, serve
from runner.comm.transfer import receive_files, send_files

__all__ = [
    "EVERYWHERE",
    "LOOPBACK",
    "Channel",
    "Message",
    "challenge",
    "exchange",
    "is_loopback",
    "receive_files",
    "respond",
    "send_files",
    "serve",
]
