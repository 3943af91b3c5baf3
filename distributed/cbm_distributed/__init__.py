"""Workers, Ray and MLflow. Nothing here is public: call the jobs in `cbm_jobs`."""
