"""AWS list prices in US dollars, for us-east-1, without the free tier.

They come from public price guides dated July 2025 to June 2026, except that Lambda's and S3's come
from older or undated ones. No price was found for AWS IoT's credentials provider, and none is
counted.
"""

SQS_REQUEST, FIFO_REQUEST = 0.40e-6, 0.50e-6
LAMBDA_REQUEST, ARM_GB_S = 0.20e-6, 13.3334e-6
TABLE_READ, TABLE_WRITE_KB = 0.125e-6, 0.625e-6
S3_WRITE_OR_LIST, S3_READ = 5e-6, 0.4e-6
TRANSFER_OUT_GB, LOGS_GB = 0.09, 0.50
METRIC_MONTH, ALARM_MONTH, DASHBOARD_MONTH, KEY_MONTH = 0.30, 0.10, 3.0, 1.0
