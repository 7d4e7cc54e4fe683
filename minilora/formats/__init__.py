"""Every file that another program or a later run reads."""
