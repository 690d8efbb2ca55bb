"""What sparkserve keeps on this machine's disk, who needs it, and how to remove the rest."""
