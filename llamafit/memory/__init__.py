"""One resolved configuration in, bytes by place out. No I/O."""
