from cbm_jobs.cli import main

main()
