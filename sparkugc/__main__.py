from sparkugc.cli import main

raise SystemExit(main())
