"""The default algorithm: select alpha by validation, then search for the tree that minimizes loss + alpha × leaves."""
