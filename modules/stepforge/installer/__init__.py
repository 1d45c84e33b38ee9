"""What install.bat and install.sh run, from the downloaded folder. It needs only the standard library."""
