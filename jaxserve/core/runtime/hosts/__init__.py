"""One model on several hosts: the leader's launches, and the collective that carries them."""
