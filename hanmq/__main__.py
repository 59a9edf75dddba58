from hanmq.cli import main

main()
