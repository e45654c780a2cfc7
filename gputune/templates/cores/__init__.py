"""The main loop that every matrix product shares, and the kinds of multiply that it runs on."""
