"""The network of a jail or sandbox, served from outside its network namespace."""
