from unghost.cli import main

main()
