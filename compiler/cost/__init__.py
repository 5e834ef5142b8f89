"""What each kind of layer holds, computes and keeps, on one rank. The estimates turn that into time and memory."""
