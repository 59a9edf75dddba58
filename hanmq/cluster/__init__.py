"""Taking the store, standing by while another broker has it, and relaying clients to that one."""
