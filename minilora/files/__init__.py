"""What another program or a later run reads."""
